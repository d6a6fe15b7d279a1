// Package e2e tests the built programs from outside, as their users meet them,
// on real VMs, Postgres and NATS.
package e2e
