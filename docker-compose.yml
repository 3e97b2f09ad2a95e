services:
  rollstitch:
    build: .
    ports:
      - "127.0.0.1:8470:8470"
    volumes:
      - store:/data
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  store:
