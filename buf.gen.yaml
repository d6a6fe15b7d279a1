version: v2
inputs:
  - directory: proto
plugins:
  - local: [go, tool, protoc-gen-go]
    out: .
    opt: module=github.com/airlock/airlock
  - local: [go, tool, protoc-gen-go-grpc]
    out: .
    opt: module=github.com/airlock/airlock
  # Standalone, so that the agent and the client do not link the HTTP layer.
  - local: [go, tool, protoc-gen-grpc-gateway]
    out: services/gateway/internal/rest
    opt: [standalone=true, module=github.com/airlock/airlock/pkg/api/airlockv1]
    types: [airlock.v1]
  - local: [go, tool, protoc-gen-openapiv2]
    out: docs
    strategy: all
    opt:
      - allow_merge=true
      - merge_file_name=openapi
      - json_names_for_fields=false
      - openapi_configuration=proto/openapi.yaml
    types: [airlock.v1]
  - local: [go, run, ./tools/sdk/generate]
    out: tools/sdk
    strategy: all
    types: [airlock.v1]
