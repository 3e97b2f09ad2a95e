"""One rollout's state: its token tree, its log and its head. Every stored row is declared here."""
