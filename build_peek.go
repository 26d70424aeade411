//go:build !gmp_nopeek

package gmp

// mayPeek allows goroutine.go to read the runtime's goroutine structure.
const mayPeek = true
