// Package ports reads ranges of ports, and names the hosts of previews.
package ports

import (
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Parse reads a port from 1 to 65535.
func Parse(text string) (int32, error) {
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%q is not a port from 1 to 65535", text)
	}
	return int32(n), nil
}

// ParseRange reads PORT or FIRST-LAST.
func ParseRange(text string) (first, last int32, err error) {
	from, to, isRange := strings.Cut(text, "-")
	if first, err = Parse(from); err != nil || !isRange {
		return first, first, err
	}
	if last, err = Parse(to); err == nil && last < first {
		err = fmt.Errorf("the range %q ends before it starts", text)
	}
	return first, last, err
}

// Among reports whether one of the ranges has a port.
func Among(ranges []string, port int32) bool {
	return slices.ContainsFunc(ranges, func(text string) bool {
		first, last, err := ParseRange(text)
		return err == nil && first <= port && port <= last
	})
}

// Without takes a port out of ranges.
func Without(ranges []string, port int32) (rest []string) {
	for _, text := range ranges {
		if !Among([]string{text}, port) {
			rest = append(rest, text)
			continue
		}
		first, last, _ := ParseRange(text)
		if first < port {
			rest = append(rest, fmt.Sprint(first, "-", port-1))
		}
		if port < last {
			rest = append(rest, fmt.Sprint(port+1, "-", last))
		}
	}
	return rest
}

const (
	// TokenPrefix starts a token that can only connect to ports.
	TokenPrefix = "airlock_port_"
	// TokenParameter is the query parameter that carries one to a preview.
	TokenParameter = "airlock_token"
)

// Authority is the domain of previews with the port that they are reached at, given the API's host.
func Authority(domain, apiHost string) string {
	if port := (&url.URL{Host: apiHost}).Port(); port != "" && !strings.Contains(domain, ":") {
		return domain + ":" + port
	}
	return domain
}

var previewHost = regexp.MustCompile(`^([1-9][0-9]{0,4})-([a-z0-9]{20})\.(.+?)\.?(:[0-9]+)?$`)

// ParseHost reads PORT-ID.DOMAIN.
func ParseHost(host string) (sandbox string, port int32, domain string, ok bool) {
	m := previewHost.FindStringSubmatch(strings.ToLower(host))
	if m == nil {
		return "", 0, "", false
	}
	port, err := Parse(m[1])
	return m[2], port, m[3], err == nil
}
