// Package simulation runs a whole fleet in one process: real schedulers and the real
// logic of workers on real Postgres, with fake VMs and a bus that loses, repeats and
// delays. It has only tests; docs/testing.md says how to run them.
//
// Each test runs in a testing/synctest bubble, so time moves only when everything waits,
// and Postgres reads its time from the same clock. Code under test must therefore never
// wait for time to pass while it holds a sync.Mutex or a row lock that another wants.
package simulation
