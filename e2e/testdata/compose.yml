# What the tests add to docker-compose.yml: the mock hosts' root, and this machine's
# cache, since the workers have no network to fill their own.
x-mocks: &mocks
  environment: {AIRLOCK_EGRESS_CA_FILE: /mock-root.pem}
  volumes: ["${AIRLOCK_EGRESS_CA_FILE}:/mock-root.pem:ro"]

x-cache: &cache
  volumes: ["${AIRLOCK_CACHE}:/var/cache/airlock"]

services:
  broker: *mocks
  builder: *mocks
  egress-1: *mocks
  egress-2: *mocks
  worker-1: *cache
  worker-2: *cache
