//go:build !gmp_stress

package gmp

const (
	isStressBuild = false
	// ringSize is how many tasks a ring holds besides its run-next task.
	ringSize = 256
)
