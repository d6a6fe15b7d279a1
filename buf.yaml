version: v2
modules:
  - path: proto
    lint:
      use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC]
      # Where buf's defaults and Google's API design guide differ, the guide wins:
      # methods return the resource itself, and nested enums carry no prefix.
      except:
        - RPC_REQUEST_RESPONSE_UNIQUE
        - RPC_RESPONSE_STANDARD_NAME
        - ENUM_VALUE_PREFIX
    breaking:
      use: [FILE]
  # Written by tools/protodeps, so that buf needs no registry.
  - path: .build/protodeps
    lint:
      ignore: [.build/protodeps]
