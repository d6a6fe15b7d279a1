package credential

import (
	"net/url"
	"slices"
	"strings"
)

// SetParameter gives a query one parameter of that name. The others keep their very bytes.
func SetParameter(rawQuery, name, value string) string {
	pairs := slices.DeleteFunc(strings.Split(rawQuery, "&"), func(pair string) bool {
		key, _, _ := strings.Cut(pair, "=")
		decoded, err := url.QueryUnescape(key)
		return pair == "" || err == nil && decoded == name
	})
	return strings.Join(append(pairs, url.QueryEscape(name)+"="+url.QueryEscape(value)), "&")
}
