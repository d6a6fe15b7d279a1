package boot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"runtime"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/airlock/airlock/pkg/guest"
)

// Network raises loopback and eth0, and listens on the control card. That card
// is in a namespace of its own, so nothing that a workload does to its own
// network cuts the agent off.
func Network() (net.Listener, error) {
	main, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer main.Close()
	listener, err := listenApart(main)
	if err != nil {
		return nil, err
	}
	loopback, err := main.LinkByName("lo")
	if err != nil {
		return nil, err
	}
	card, err := findCard(main, guest.Workload)
	if err != nil {
		return nil, err
	}
	if err := setResolver(); err != nil {
		log.Print("set the resolver: ", err)
	}
	return listener, errors.Join(
		main.LinkSetUp(loopback),
		main.LinkSetName(card, "eth0"),
		disableIPv6("eth0"),
		guest.Workload.RaiseGuestEnd(main, card),
		main.RouteAdd(&netlink.Route{LinkIndex: card.Attrs().Index, Gw: guest.Workload.Host.AsSlice()}),
	)
}

func listenApart(main *netlink.Handle) (net.Listener, error) {
	card, err := findCard(main, guest.Control)
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return nil, err
	}
	defer home.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return nil, err
	}
	// The listener keeps the namespace alive.
	listener, err := listenHere(main, card)
	return listener, errors.Join(err, unix.Setns(int(home.Fd()), unix.CLONE_NEWNET))
}

func listenHere(main *netlink.Handle, card netlink.Link) (net.Listener, error) {
	if err := errors.Join(disableIPv6("default"), main.LinkSetNsPid(card, unix.Gettid())); err != nil {
		return nil, err
	}
	here, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	defer here.Close()
	if card, err = findCard(here, guest.Control); err != nil {
		return nil, err
	}
	if err := guest.Control.RaiseGuestEnd(here, card); err != nil {
		return nil, err
	}
	config := net.ListenConfig{}
	config.SetMultipathTCP(false)
	return config.Listen(context.Background(), "tcp4", fmt.Sprint(":", guest.AgentPort))
}

func findCard(h *netlink.Handle, link guest.Link) (netlink.Link, error) {
	cards, err := h.LinkList()
	if err != nil {
		return nil, err
	}
	for _, card := range cards {
		if bytes.Equal(card.Attrs().HardwareAddr, link.GuestMAC) {
			return card, nil
		}
	}
	return nil, fmt.Errorf("no network card has the address %s", link.GuestMAC)
}

// setResolver replaces what an image has there, which may be a dangling link. On a full disk it leaves that.
func setResolver() error {
	const path, next = "/etc/resolv.conf", "/etc/resolv.conf.new"
	defer os.Remove(next)
	err := errors.Join(os.MkdirAll("/etc", 0o755), os.WriteFile(next, fmt.Appendln(nil, "nameserver", guest.Workload.Host), 0o644))
	if err != nil {
		return err
	}
	return errors.Join(os.RemoveAll(path), os.Rename(next, path))
}

// disableIPv6 keeps programs from trying addresses that lead nowhere.
func disableIPv6(card string) error {
	err := os.WriteFile("/proc/sys/net/ipv6/conf/"+card+"/disable_ipv6", []byte("1"), 0)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	}
	return err
}
