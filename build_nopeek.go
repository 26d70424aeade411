//go:build gmp_nopeek

package gmp

// In this build a goroutine pointer is only an identity, as it is after a failed probe.
const mayPeek = false
