package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

const (
	maxRuleBytes = 512
	passthrough  = "passthrough"
)

// Rule is one line of a policy.
type Rule struct {
	// Exactly one of name and prefix is set. The name may be "*" or start with "*.".
	name   string
	prefix netip.Prefix
	// port is 0 where none was given.
	port        uint16
	methods     []string
	path        string
	passthrough bool
}

var (
	methodForm = regexp.MustCompile(`^(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE|QUERY|PROPFIND|PROPPATCH|MKCOL|COPY|MOVE|LOCK|UNLOCK|REPORT)$`)
	nameForm   = regexp.MustCompile(`^([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}$`)
	// A last label like this makes some resolvers take the name for an address.
	numericEnd  = regexp.MustCompile(`(^|\.)([0-9]+|0x[0-9a-f]*)$`)
	commaSpaces = regexp.MustCompile(`\s*,\s*`)
	cidrForm    = regexp.MustCompile(`^([0-9.]+|[0-9a-fA-F:.]*:[0-9a-fA-F.]*:[0-9a-fA-F:.]*)/([0-9]+)(?::([0-9]+))?$`)
	toASCII     = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.CheckHyphens(false))
)

// Name returns the one spelling of a host name: lower-case, with no dot at its end.
// It takes only ASCII, since servers would map other letters in their own ways.
func Name(text string) (string, bool) {
	name := strings.TrimSuffix(strings.ToLower(text), ".")
	ascii := utf8.RuneCountInString(text) == len(text)
	return name, ascii && len(name) <= 253 && nameForm.MatchString(name) && !numericEnd.MatchString(name)
}

// ParseRule reads a rule as people type it.
func ParseRule(text string) (Rule, error) {
	r, err := parseRule(text)
	if err == nil && max(len(text), len(r.String())) > maxRuleBytes {
		err = fmt.Errorf("it is longer than %d bytes", maxRuleBytes)
	}
	if err != nil {
		return Rule{}, fmt.Errorf("the rule %.100q: %w", text, err)
	}
	return r, nil
}

func parseRule(text string) (r Rule, err error) {
	words := strings.Fields(commaSpaces.ReplaceAllString(text, ","))
	switch {
	case len(words) == 0:
		return r, errors.New("it is empty")
	case len(words) > 2:
		return r, errors.New("write one host to a rule, as in `GET,HEAD example.com/path`")
	case len(words) == 2 && strings.EqualFold(words[0], passthrough):
		r.passthrough = true
	case len(words) == 2:
		r.methods = slices.Compact(slices.Sorted(strings.SplitSeq(strings.ToUpper(words[0]), ",")))
		for _, method := range r.methods {
			if !methodForm.MatchString(method) {
				return r, fmt.Errorf("%q is not an HTTP method; write one host to a rule", method)
			}
		}
	}
	if err := r.parseTarget(words[len(words)-1]); err != nil {
		return r, err
	}
	if r.passthrough && (r.path != "" || r.name == "*") {
		return r, errors.New("passthrough takes one host, and no path, since requests are not seen")
	}
	return r, nil
}

func (r *Rule) parseTarget(target string) error {
	if m := cidrForm.FindStringSubmatch(target); m != nil {
		prefix, err := netip.ParsePrefix(m[1] + "/" + m[2])
		if err != nil {
			return errors.New("it is not a valid CIDR")
		}
		r.prefix = prefix.Masked()
		return r.parsePort(m[3])
	}
	port := ""
	if scheme, rest, isURL := strings.Cut(target, "://"); isURL {
		target, port = rest, map[string]string{"http": "80", "ws": "80", "https": "443", "wss": "443", "ssh": "22"}[strings.ToLower(scheme)]
		if authority, _, _ := strings.Cut(rest, "/"); port == "" && !strings.Contains(authority, ":") {
			return fmt.Errorf("the port of %s:// is not known; write HOST:PORT", scheme)
		}
	}
	if strings.ContainsAny(target, "?#") {
		return errors.New("a rule cannot match a query or fragment; end it with the path")
	}
	host, path, _ := strings.Cut(target, "/")
	if strings.Contains(host, "@") {
		return errors.New("leave out the user and password; credentials belong in a secret")
	}
	if _, err := netip.ParseAddr(host); err != nil {
		if i := strings.LastIndex(host, ":"); i >= 0 && !strings.HasSuffix(host, "]") {
			if host, port = host[:i], host[i+1:]; port == "" {
				return errors.New("a port must follow the colon")
			}
		}
	}
	return errors.Join(r.parseHost(strings.Trim(host, "[]")), r.parsePort(port), r.parsePath(path))
}

func (r *Rule) parseHost(host string) error {
	if addr, err := netip.ParseAddr(host); err == nil && addr.Zone() == "" {
		r.prefix = netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen())
		return nil
	}
	rest, wild := strings.CutPrefix(host, "*.")
	ascii, err := toASCII.ToASCII(rest)
	if err == nil {
		_, err = toASCII.ToASCII(ascii) // Bytes that are not UTF-8 only fail now.
	}
	name, ok := Name(ascii)
	switch {
	case host == "*":
		r.name = host
	case strings.Contains(rest, "*"):
		return errors.New("a star stands for whole labels at the start only, as in *.example.com")
	case strings.Contains(host, ","):
		return errors.New("write one host to a rule")
	case !ok || err != nil:
		return fmt.Errorf("%q is neither a host name nor an address", host)
	case wild:
		r.name = "*." + name
	default:
		r.name = name
	}
	return nil
}

func (r *Rule) parsePort(text string) error {
	port, err := strconv.ParseUint(text, 10, 16)
	if text != "" && (err != nil || port == 0) {
		return fmt.Errorf("%q is not a port", text)
	}
	r.port = uint16(port)
	return nil
}

func (r *Rule) parsePath(text string) error {
	path, err := url.PathUnescape("/" + strings.TrimSuffix(text, "*"))
	if err != nil || ambiguous(path) || strings.ContainsAny(path, "*%;") {
		return errors.New("its path must be a plain prefix, such as /repos/acme")
	}
	r.path = strings.TrimRight(path, "/")
	return nil
}

// String is the rule's one spelling.
func (r Rule) String() string {
	text := r.name
	switch {
	case r.name != "":
	case !r.prefix.IsSingleIP():
		text = r.prefix.String()
	case r.prefix.Addr().Is6():
		text = "[" + r.prefix.Addr().String() + "]"
	default:
		text = r.prefix.Addr().String()
	}
	if r.port != 0 {
		text += fmt.Sprint(":", r.port)
	}
	if r.path != "" {
		// The slash at the end tells an address with a path from a CIDR.
		text += (&url.URL{Path: r.path}).EscapedPath() + "/"
	}
	if r.passthrough {
		return passthrough + " " + text
	}
	return strings.TrimSpace(strings.Join(r.methods, ",") + " " + text)
}

// narrowed reports whether the rule is about some HTTP requests only.
func (r Rule) narrowed() bool { return r.methods != nil || r.path != "" }

// coversHost never takes a name for an address, nor the other way round.
func (r Rule) coversHost(t Target) bool {
	if t.Name == "" {
		return r.prefix.Contains(t.Addr)
	}
	return r.name == t.Name || strings.HasPrefix(r.name, "*") && strings.HasSuffix(t.Name, r.name[1:])
}

func (r Rule) allows(t Target) bool {
	if r.port == 0 && r.name != "" && r.name != "*" {
		return r.coversHost(t) && t.Web()
	}
	return r.denies(t)
}

func (r Rule) denies(t Target) bool { return r.coversHost(t) && (r.port == 0 || r.port == t.Port) }

func (r Rule) coversMethod(method string) bool {
	return r.methods == nil || slices.Contains(r.methods, strings.ToUpper(method))
}
