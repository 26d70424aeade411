// Service is a small HTTP service that runs all its work on one executor.
//
//	GET  /lookup?key=K  answers from the interactive lane
//	GET  /hedged?key=K  the same, with a second attempt if the first is slow or fails
//	POST /reindex       queues a job on the batch lane, and answers 202 at once
//	GET  /metrics       each lane's figures, for Prometheus
//
// It listens on loopback only. It answers 503 to a lookup that fails or cannot
// start by its deadline, and to a job when the batch queue is full. On SIGTERM or
// an interrupt it finishes what it has accepted, and exits.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gmp/gmp"
)

func main() {
	port := flag.Int("port", 8080, "port on 127.0.0.1; 0 picks a free one")
	deadline := flag.Duration("deadline", time.Second, "how long a lookup may wait to start")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", *port))
	if err == nil {
		fmt.Printf("http://%s\n", listener.Addr())
		err = serve(ctx, listener, *deadline, slowBackend)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// hedgeDelay is above the backend's usual latency, so few lookups need a second attempt.
const hedgeDelay = 20 * time.Millisecond

// slowBackend stands in for a database.
func slowBackend(key string) ([]byte, error) {
	time.Sleep(5 * time.Millisecond)
	return []byte("value of " + key), nil
}

// serve returns when ctx has ended and the accepted work is done.
func serve(ctx context.Context, listener net.Listener, deadline time.Duration, backend func(key string) ([]byte, error)) error {
	e := gmp.New(gmp.WithSlowTaskHandler(func(t gmp.SlowTask) { slog.Warn("slow task", "task", t) }))
	interactive := e.NewLane(gmp.WithName("interactive"), gmp.WithWeight(8), gmp.WithLimit(16))
	batch := e.NewLane(gmp.WithName("batch"), gmp.WithLimit(2), gmp.WithQueueSize(16))
	digest := func(key string) ([sha256.Size]byte, error) {
		value, err := gmp.BlockValue(func() ([]byte, error) { return backend(key) })
		return sha256.Sum256(value), err
	}

	mux := http.NewServeMux()
	handleLookup := func(w http.ResponseWriter, r *http.Request) {
		// Under overload, the deadline lets Do favour the requests that can still finish.
		ctx, cancel := context.WithTimeout(r.Context(), deadline)
		defer cancel()
		key := r.FormValue("key") // A losing attempt outlives the handler, so it must not read r.
		task := func(context.Context) ([sha256.Size]byte, error) { return digest(key) }
		var sum [sha256.Size]byte
		var err error
		if r.URL.Path == "/hedged" {
			sum, err = gmp.Hedge(ctx, interactive, hedgeDelay, 2, task)
		} else {
			sum, err = gmp.Do(ctx, interactive, task)
		}
		if err != nil {
			http.Error(w, "unavailable", http.StatusServiceUnavailable) // err may hold a panic's text
			return
		}
		fmt.Fprintf(w, "%x\n", sum)
	}
	mux.HandleFunc("GET /lookup", handleLookup)
	mux.HandleFunc("GET /hedged", handleLookup)
	mux.HandleFunc("POST /reindex", func(w http.ResponseWriter, _ *http.Request) {
		if err := batch.TryGo(func() {
			for shard := range 4 {
				if _, err := digest(fmt.Sprint("shard", shard)); err != nil {
					slog.Error("reindex failed", "shard", shard, "err", err)
				}
			}
		}); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		w.WriteHeader(http.StatusAccepted)
	})
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{interactive, batch})
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))

	server := &http.Server{Handler: mux, ReadHeaderTimeout: 5 * time.Second}
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	var err error
	select {
	case err = <-failed:
	case <-ctx.Done():
	}

	// The server goes first, as its handlers may still submit.
	grace, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	err = errors.Join(err, server.Shutdown(grace), e.Shutdown(grace))
	slog.Info("stopped", "stats", e.Stats())
	return err
}
