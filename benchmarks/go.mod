module github.com/gmp/gmp/benchmarks

go 1.27.0

require (
	github.com/alitto/pond/v2 v2.7.3
	github.com/destel/rill v0.9.0
	github.com/go-pkgz/pool v0.9.0
	github.com/panjf2000/ants/v2 v2.12.1
	github.com/gmp/gmp v0.0.0
	github.com/sourcegraph/conc v0.3.0
	golang.org/x/sync v0.25.0
)

require (
	github.com/puzpuzpuz/xsync/v4 v4.6.0 // indirect
	go.uber.org/multierr v1.11.0 // indirect
	go.yaml.in/yaml/v3 v3.0.6 // indirect
)

replace github.com/gmp/gmp => ..
