//go:build cgo && unix

package bench

import "github.com/gmp/gmp/internal/ccalls"

func init() { computeInC = ccalls.Work }
