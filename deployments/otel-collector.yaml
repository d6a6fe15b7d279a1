# For the OpenTelemetry Collector (contrib). It takes the services' OTLP, offers their
# metrics to Prometheus on port 8889, and sends traces on to TRACES_ENDPOINT.
# Give each service OTEL_EXPORTER_OTLP_ENDPOINT=http://collector.example.com:4318.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 512}
  batch:

exporters:
  prometheus: {endpoint: "0.0.0.0:8889"}
  otlphttp: {endpoint: "${env:TRACES_ENDPOINT}"}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [otlphttp]}
    metrics: {receivers: [otlp], processors: [memory_limiter, batch], exporters: [prometheus]}
