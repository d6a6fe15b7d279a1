openapiOptions:
  file:
    - file: airlock/v1/sandbox.proto
      option:
        info:
          title: Airlock
          version: v1
        securityDefinitions:
          security:
            bearer:
              type: TYPE_API_KEY
              in: IN_HEADER
              name: Authorization
              description: The word "Bearer", a space and the API key.
        security:
          - securityRequirement:
              bearer: {}
