package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/airlock/airlock/pkg/testenv"
)

// serveWheels makes the mock hosts a package index, with what tools/setup/test-wheels has downloaded.
func serveWheels(t *testing.T) *hosts {
	if testenv.NeedFull(t); inLab {
		t.Skip("too slow in the lab")
	}
	h, dir := startHosts(t), filepath.Join(os.Getenv("AIRLOCK_TEST_BIN"), "wheels")
	wheels := must(os.ReadDir(dir))(t)
	h.Handle("/packages/", http.StripPrefix("/packages/", http.FileServer(http.Dir(dir))))
	h.HandleFunc("/simple/{name}/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		for _, wheel := range wheels {
			if strings.HasPrefix(wheel.Name(), strings.ReplaceAll(r.PathValue("name"), "-", "_")+"-") {
				fmt.Fprintf(w, `<a href="https://files.pythonhosted.org/packages/%s">%[1]s</a>`, wheel.Name())
			}
		}
	})
	return h
}

func TestTheAnalysisExample(t *testing.T) {
	serveWheels(t)
	_, s := shared(t).tenant()
	s.build("analysis", "--dockerfile", "../docs/examples/analysis", "--allow", "pypi.org", "--allow", "files.pythonhosted.org",
		"--start", "python3 /opt/serve.py", "--ready-port", "8000")
	b := s.of("analysis")
	s.ok("cp", files(t, "sales.csv", "city,sum\nOslo,3\nRome,4\n")+"/sales.csv", b.Id+":/work/")
	equal(t, "the answer", s.ok("exec", b.Id, "--", "curl", "-s", "localhost:8000", "-d", `pd.read_csv("sales.csv")["sum"].sum()`), "7")
}

func TestTheExamplesInThreeLanguages(t *testing.T) {
	beside(t)
	_, s := shared(t).tenant()
	equal(t, "Go", s.program(inTestBin(t, "example")), "42")
	equal(t, "Python", s.python("../docs/examples/over_grpc.py"), "42")
	equal(t, "curl", s.program("../docs/examples/curl.sh"), "42")
	equal(t, "sandboxes left", s.ok("ls", "--json"), "[]")
	served := s.http("GET", "/openapi.json", "", "Authorization", "")
	equal(t, "the OpenAPI file", served.body, string(must(os.ReadFile("../docs/openapi.swagger.json"))(t)))
}
