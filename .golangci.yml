version: "2"

linters:
  default: standard
  enable:
    - depguard
    - errorlint
    - misspell
    - nilerr
    - nolintlint
    - revive
    - unconvert
  settings:
    depguard:
      rules:
        pkg:
          files: ["**/pkg/**"]
          deny:
            - {pkg: github.com/airlock/airlock/services, desc: libraries import no service}
            - {pkg: github.com/airlock/airlock/tools, desc: libraries import no tool}
        # A service's own packages are internal, so only these can be imported at all.
        services:
          files: ["**/services/**"]
          deny:
            - {pkg: github.com/airlock/airlock/services/broker$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/services/builder$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/services/egress$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/services/gateway$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/services/scheduler$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/services/worker$, desc: a service imports no other}
            - {pkg: github.com/airlock/airlock/tools, desc: a service imports no tool}
        database:
          files: ["**/pkg/**", "!**/pkg/record/**", "**/services/agent/**", "**/services/builder/**", "**/services/egress/**", "**/services/gateway/**", "**/services/worker/**"]
          deny:
            - {pkg: github.com/jackc/pgx, desc: this part never opens Postgres}
            - {pkg: github.com/airlock/airlock/pkg/record, desc: this part never opens Postgres}
        agent:
          files: ["**/services/agent/**"]
          deny:
            - {pkg: github.com/nats-io, desc: the agent stays small}
            - {pkg: github.com/airlock/airlock/pkg/bus, desc: the agent stays small}
    errcheck:
      # Where a close can lose data, its error is checked by hand.
      exclude-functions: [os.Remove, os.RemoveAll, golang.org/x/sys/unix.Close]
    revive:
      rules:
        - name: package-comments
        - name: exported
        - name: context-as-argument
          arguments: [{allowTypesBefore: "*testing.T"}]
        - name: error-return
        - name: indent-error-flow
        - name: unreachable-code
  exclusions:
    presets: [std-error-handling]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/airlock/airlock]
