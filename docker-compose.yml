name: coterie

x-coterie: &coterie
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # requests get 20 s to drain
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: .env
  environment:
    COTERIE_DATABASE_URL: postgresql://coterie:${POSTGRES_PASSWORD:?set it in .env}@postgres/coterie
    COTERIE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis/0
    COTERIE_WRITE_KEY: ${COTERIE_WRITE_KEY:?set it in .env}
    COTERIE_READ_KEY: ${COTERIE_READ_KEY:?set it in .env}
    COTERIE_ANALYST_KEY: ${COTERIE_ANALYST_KEY:?set it in .env}
    COTERIE_ADMIN_KEY: ${COTERIE_ADMIN_KEY:?set it in .env}
  volumes: ["files:/data"]
  logging: &logging
    driver: local # rotates the log files
  depends_on:
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}

x-healthcheck: &healthcheck
  interval: 30s
  timeout: 20s
  start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: coterie
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    logging: *logging
    healthcheck:
      <<: *healthcheck
      # Over TCP, because during its first initialisation it listens only on its Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, coterie]

  redis: # no volume: it holds only notifications, which each tick sends again
    image: redis:8
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    logging: *logging
    healthcheck:
      <<: *healthcheck
      test: [CMD, redis-cli, -e, ping]

  migrate:
    <<: *coterie
    command: [coterie, migrate]
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}

  api:
    <<: *coterie
    command: [coterie, serve, --host, 0.0.0.0, --port, "8000", --workers, "${API_WORKERS:-2}"]
    ports: ["${API_ADDRESS:-127.0.0.1:8000}:8000"]
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]

  worker:
    <<: *coterie
    command: [coterie, worker]
    cpu_shares: 128 # the default is 1024, so on a busy host the API has priority
    healthcheck:
      <<: *healthcheck
      test: [CMD, coterie, doctor, database, broker]

  beat:
    <<: *coterie
    command: [coterie, beat]
    healthcheck:
      <<: *healthcheck
      test: [CMD, coterie, doctor, broker]

volumes:
  database:
  files:
