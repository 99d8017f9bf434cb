# A server and its bots on one machine. Build the image from the Containerfile first, and then:
#
#   docker compose --file deploy/compose.yaml up --detach --scale bot=2
name: matchyard

services:
  server:
    image: &image ${MATCHYARD_IMAGE:-localhost/matchyard}
    # There is no --auth or TLS, so the ports are published only on this machine's loopback.
    command:
      - server
      - --insecure
      - --listen=0.0.0.0:50051
      - --http=0.0.0.0:8980
      - --public-url=http://localhost:8980
      - --data-dir=/var/lib/matchyard/server
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8980:8980
    volumes:
      - server:/var/lib/matchyard
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8980/healthz')"]
      interval: 5s
      start_period: 1m
    cap_drop: [ALL]
    restart: unless-stopped

  bot:
    image: *image
    command:
      - bot
      - --remote=server:50051
      - --work-dir=/var/lib/matchyard/bot
      - --sandbox=bwrap
      - --stop-timeout=5m
      - --grace=10s
    # bubblewrap has to make namespaces and mount /proc. With --sandbox=none, remove these.
    security_opt:
      - seccomp=unconfined
      - apparmor=unconfined
      - systempaths=unconfined
    cap_drop: [ALL]
    # This allows for --stop-timeout, then the grace, then uploads.
    stop_grace_period: 6m
    depends_on:
      server:
        condition: service_healthy
    restart: unless-stopped

volumes:
  server:
