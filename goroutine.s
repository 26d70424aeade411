#include "textflag.h"

// The runtime keeps the running goroutine in thread-local storage on x86, and
// in a register that the assembler calls g on every other architecture.

#ifdef GOARCH_amd64
#define STORE_G(to) MOVQ (TLS), AX; MOVQ AX, to
#endif
#ifdef GOARCH_386
#define STORE_G(to) MOVL (TLS), AX; MOVL AX, to
#endif
#ifdef GOARCH_arm
#define STORE_G(to) MOVW g, to
#endif
#ifdef GOARCH_arm64
#define STORE_G(to) MOVD g, to
#endif
#ifdef GOARCH_loong64
#define STORE_G(to) MOVV g, to
#endif
#ifdef GOARCH_mips
#define STORE_G(to) MOVW g, to
#endif
#ifdef GOARCH_mipsle
#define STORE_G(to) MOVW g, to
#endif
#ifdef GOARCH_mips64
#define STORE_G(to) MOVV g, to
#endif
#ifdef GOARCH_mips64le
#define STORE_G(to) MOVV g, to
#endif
#ifdef GOARCH_ppc64
#define STORE_G(to) MOVD g, to
#endif
#ifdef GOARCH_ppc64le
#define STORE_G(to) MOVD g, to
#endif
#ifdef GOARCH_riscv64
#define STORE_G(to) MOV g, to
#endif
#ifdef GOARCH_s390x
#define STORE_G(to) MOVD g, to
#endif
#ifdef GOARCH_wasm
#define STORE_G(to) MOVD g, to
#endif

// func getCurrentGoroutine() *goroutine
TEXT ·getCurrentGoroutine(SB), NOSPLIT, $0
	STORE_G(ret+0(FP))
	RET
