module github.com/gmp/gmp

go 1.27.0

require (
	github.com/puzpuzpuz/xsync/v4 v4.6.0
	go.uber.org/goleak v1.3.0
	golang.org/x/sync v0.25.0
	pgregory.net/rapid v1.3.0
)

require github.com/stretchr/testify v1.12.1 // indirect
