"""The store on one Redis server or a cluster."""
