// Package controlplane tests gateways, schedulers and brokers together, as processes on a
// real Postgres and NATS. In place of a worker stands a script, so that a test can hold or
// fail one order, and can have thousands of sandboxes. No VM is started.
package controlplane
