package database

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/airlock/airlock/pkg/daemon"
)

const (
	// maxGroup bounds the rows that one statement writes, and so how long it holds its locks.
	maxGroup = 64
	// groupPatience keeps a statement that waits for a lock from holding up those behind it.
	groupPatience = 250 * time.Millisecond
)

// Grouper makes one statement of the writes that arrive while an earlier one is under way.
// Postgres spends more on starting and committing a statement than on a row. A write that finds none under way waits for nothing.
type Grouper[In, Out any] struct {
	// One makes a write by itself.
	One func(context.Context, In) (Out, error)
	// Many makes writes of one key together. Those for which it gives nil are then made by One.
	Many func(context.Context, []In) ([]*Out, error)

	mu sync.Mutex
	// queues has an entry for each key with a statement under way.
	queues map[string][]*write[In, Out]
}

// write has its results set once done is closed.
type write[In, Out any] struct {
	in In
	// caller ends when its caller has left.
	caller context.Context
	done   chan struct{}
	out    *Out
	err    error
}

// Do makes a write, perhaps with others of the same key.
func (g *Grouper[In, Out]) Do(ctx context.Context, key string, in In) (out Out, _ error) {
	w := g.enqueue(ctx, key, in)
	if w == nil {
		defer func() { go g.drain(key) }()
		return g.One(ctx, in)
	}
	patience, cancel := context.WithTimeout(ctx, groupPatience)
	defer cancel()
	select {
	case <-w.done:
	case <-patience.Done():
		if g.withdraw(key, w) {
			return g.One(ctx, in)
		}
	}
	select {
	case <-w.done:
	case <-ctx.Done():
		return out, ctx.Err()
	}
	switch {
	case w.err != nil:
		return out, w.err
	case w.out == nil:
		return g.One(ctx, in)
	}
	return *w.out, nil
}

// enqueue gives nil if the caller is the first, and is to write by itself.
func (g *Grouper[In, Out]) enqueue(ctx context.Context, key string, in In) *write[In, Out] {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.queues == nil {
		g.queues = map[string][]*write[In, Out]{}
	}
	queue, underWay := g.queues[key]
	if !underWay {
		g.queues[key] = nil
		return nil
	}
	w := &write[In, Out]{in: in, caller: ctx, done: make(chan struct{})}
	g.queues[key] = append(queue, w)
	return w
}

// withdraw reports false if the write is in a statement already.
func (g *Grouper[In, Out]) withdraw(key string, w *write[In, Out]) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.Index(g.queues[key], w)
	if i >= 0 {
		g.queues[key] = slices.Delete(g.queues[key], i, i+1)
	}
	return i >= 0
}

func (g *Grouper[In, Out]) drain(key string) {
	for group := g.take(key); len(group) > 0; group = g.take(key) {
		outs, err := g.run(group)
		for i, w := range group {
			if i < len(outs) {
				w.out = outs[i]
			}
			w.err = err
			close(w.done)
		}
	}
}

func (g *Grouper[In, Out]) run(group []*write[In, Out]) (_ []*Out, err error) {
	defer daemon.Recover(context.Background(), "write a group of rows", &err)
	if len(group) == 1 {
		out, err := g.One(group[0].caller, group[0].in)
		return []*Out{&out}, err
	}
	ins := make([]In, len(group))
	for i, w := range group {
		ins[i] = w.in
	}
	ctx, cancel := context.WithTimeout(context.Background(), QueryDeadline)
	defer cancel()
	return g.Many(ctx, ins)
}

// take forgets a key for which nothing waits.
func (g *Grouper[In, Out]) take(key string) []*write[In, Out] {
	g.mu.Lock()
	defer g.mu.Unlock()
	queue := g.queues[key]
	if len(queue) == 0 {
		delete(g.queues, key)
		return nil
	}
	n := min(len(queue), maxGroup)
	g.queues[key] = queue[n:]
	return queue[:n]
}
