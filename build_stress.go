//go:build gmp_stress

package gmp

// The stress build is for tests. Its rings overflow and wrap at once, and it yields
// at random in injectYield, so that rare interleavings become common.
const (
	isStressBuild = true
	ringSize      = 4
)
