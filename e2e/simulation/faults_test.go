package simulation

import (
	"slices"
	"time"
)

// fault is something that goes wrong. begin gives what ends it, or nil if there was nothing to harm.
type fault struct {
	name string
	// silences is set if a worker is not heard meanwhile.
	silences bool
	begin    func(f *fleet, d draw) (end func())
}

var faults = []fault{
	{"a scheduler is killed", false, onScheduler(func(c *controlHost, _ draw) func() {
		if c.process == nil {
			return nil
		}
		c.kill()
		return c.start
	})},
	{"a scheduler dies at a query", false, onScheduler(func(c *controlHost, d draw) func() { return c.setTrap(d, true) })},
	{"a connection to Postgres breaks", false,
		onScheduler(func(c *controlHost, d draw) func() { return c.setTrap(d, false) })},
	{"a scheduler loses Postgres", false,
		onScheduler(func(c *controlHost, _ draw) func() { return c.fleet.raise(&c.databaseOutages) })},
	{"a scheduler is cut off the bus", false,
		onScheduler(func(c *controlHost, d draw) func() { return c.fleet.cut(&c.link, d) })},
	{"a worker is killed", true, onHost(func(h *host, _ draw) func() {
		if h.process == nil {
			return nil
		}
		h.endanger()
		h.killWorker()
		return h.powerOn
	})},
	{"a worker is restarted", false, func(f *fleet, d draw) func() {
		h := pick(f.hosts, d.target)
		if locked(f, func() bool { return h.process == nil }) {
			return nil
		}
		h.stopWorker()
		f.with(h.endanger)
		return h.powerOn
	}},
	{"a worker is cut off the bus", true, onHost(func(h *host, d draw) func() {
		h.endanger()
		end := h.fleet.cut(&h.link, d)
		return func() {
			h.fleet.with(h.endanger)
			end()
		}
	})},
	{"a host reboots", true, onHost(func(h *host, _ draw) func() {
		h.powerOff()
		h.booted = time.Now()
		return h.powerOn
	})},
	{"a VMM is killed", false, onHost(func(h *host, d draw) func() {
		for v := range h.vms {
			if v.life.Err() == nil {
				v.crash()
				return func() {}
			}
		}
		return nil
	})},
	{"an egress gateway is killed", false, onHost(func(h *host, _ draw) func() {
		if h.egress == nil {
			return nil
		}
		h.egress = nil
		return h.powerOn
	})},
	{"an egress gateway hangs", false, onHost(func(h *host, _ draw) func() {
		if h.egress == nil {
			return nil
		}
		return h.fleet.raise(&h.egress.hangs)
	})},
	{"a disk is full", false, onHost(func(h *host, _ draw) func() { return h.fleet.raise(&h.fullDisks) })},
	{"VMs do not start", false, onHost(func(h *host, _ draw) func() { return h.fleet.raise(&h.brokenVMMs) })},
	{"a worker loses the store", false, onHost(func(h *host, _ draw) func() { return h.fleet.raise(&h.storeOutages) })},
	{"the bus is stormy", false, func(f *fleet, _ draw) func() {
		setWeather := func(w weather) {
			f.mu.Lock()
			defer f.mu.Unlock()
			f.weather = w
			for _, h := range f.hosts {
				h.endanger()
			}
		}
		setWeather(stormyBus)
		return func() { setWeather(usualBus) }
	}},
}

// onScheduler and onHost pick a fault's target, and hold fleet.mu while it begins.
func onScheduler(begin func(*controlHost, draw) func()) func(*fleet, draw) func() {
	return func(f *fleet, d draw) func() {
		return locked(f, func() func() { return begin(pick(f.schedulers, d.target), d) })
	}
}

func onHost(begin func(*host, draw) func()) func(*fleet, draw) func() {
	return func(f *fleet, d draw) func() {
		return locked(f, func() func() { return begin(pick(f.hosts, d.target), d) })
	}
}

// raise counts faults until the function that it gives is called. It needs f.mu, and that function takes it.
func (f *fleet) raise(counts ...*int) (lower func()) {
	add := func(n int) {
		for _, count := range counts {
			*count += n
		}
	}
	add(1)
	return func() { f.with(func() { add(-1) }) }
}

// cut partitions a machine from the bus, one way or both.
func (f *fleet) cut(l *link, d draw) (mend func()) {
	return f.raise(pick([][]*int{{&l.cannotSend}, {&l.cannotReceive}, {&l.cannotSend, &l.cannotReceive}}, d.option)...)
}

// setTrap lands a fault between two queries, which no instant of the clock does.
func (c *controlHost) setTrap(d draw, kills bool) func() {
	if c.process == nil || c.process.trap != nil {
		return nil
	}
	c.process.trap = &trap{passing: d.option / 2 % 24, fate: pick([]writeFate{neverSent, answerLost}, d.option),
		kills: kills}
	return c.start
}

// endanger notes that the fleet may give the host's VMs up. It needs fleet.mu.
func (h *host) endanger() {
	for v := range h.vms {
		v.endanger()
	}
}

// repair is the end of a fault that is in force.
type repair struct {
	due time.Time
	do  func()
}

// chooseFault makes a cut-off worker three times as likely as any other, since it alone leaves a VM running unseen.
func chooseFault(d draw) fault {
	cutOff := faults[slices.IndexFunc(faults, func(f fault) bool { return f.name == "a worker is cut off the bus" })]
	return pick(append(slices.Clone(faults), cutOff, cutOff), d.kind)
}

// inject begins a fault, and reports whether it found something to harm.
func (f *fleet) inject(chosen fault, d draw) (repair, bool) {
	end := chosen.begin(f, d)
	if end == nil {
		return repair{}, false
	}
	f.with(func() {
		f.note("fault: %s (target %d of 6, for %s)", chosen.name, d.target%6, d.length)
		f.tally["fault: "+chosen.name]++
	})
	return repair{time.Now().Add(d.length), end}, true
}
