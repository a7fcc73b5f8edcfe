# One broker that keeps its data in PostgreSQL:
#   ADMIN_PASSWORD=... DATABASE_PASSWORD=... docker compose --file deploy/compose.yaml up
name: keepwhile

services:
  broker:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      KEEPWHILE_STORAGE: postgresql://keepwhile@postgres/keepwhile
      # Outside the URL, the password needs no escaping.
      PGPASSWORD: ${DATABASE_PASSWORD:?set a password for the database}
      KEEPWHILE_DEFAULT_USER: admin
      KEEPWHILE_DEFAULT_PASSWORD: ${ADMIN_PASSWORD:?set a password for the user admin}
    # Remove 127.0.0.1 to serve other machines, once TLS is set up.
    ports:
      - 127.0.0.1:5672:5672
      - 127.0.0.1:1883:1883
      - 127.0.0.1:61613:61613
      - 127.0.0.1:15672:15672
      - 127.0.0.1:5570:5570
    volumes:
      - broker:/var/lib/keepwhile
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 100s

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: keepwhile
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?set a password for the database}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first makes the database listens only on a local socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, keepwhile]
      interval: 2s
      retries: 60
    restart: unless-stopped

volumes:
  broker:
  postgres:
