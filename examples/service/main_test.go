package main

import (
	"bufio"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"
)

// TestMain lets a test run this binary as the service itself.
func TestMain(m *testing.M) {
	if os.Getenv("RUN_AS_SERVICE") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

// The client uses no proxy, and leaves no spare connection for a shutdown to wait for.
var client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}}

func call(t *testing.T, method, url string) (status int, body string) {
	request, err := http.NewRequest(method, url, nil)
	if err != nil {
		t.Error(err)
		return 0, ""
	}
	response, err := client.Do(request)
	if err != nil {
		t.Error(err)
		return 0, ""
	}
	defer response.Body.Close()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		t.Error(err)
	}
	return response.StatusCode, string(data)
}

func assertLines(t *testing.T, text string, lines ...string) {
	t.Helper()
	for _, line := range lines {
		if !strings.Contains(text, line) {
			t.Errorf("no %q in:\n%s", line, text)
		}
	}
}

func TestLoadScrapeAndSIGTERMLoseNothing(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("no SIGTERM")
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	var log strings.Builder
	cmd := exec.CommandContext(ctx, os.Args[0], "-port=0", "-deadline=1m")
	cmd.Env, cmd.Stderr = append(os.Environ(), "RUN_AS_SERVICE=1"), &log
	stdout, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	url, _ := bufio.NewReader(stdout).ReadString('\n')
	if url = strings.TrimSpace(url); !strings.HasPrefix(url, "http://127.0.0.1:") {
		t.Fatalf("the service is at %q, expected loopback", url)
	}

	// Eight clients never fill the interactive lane, and flood the batch lane.
	const clients, rounds = 8, 25
	var jobs, rejected atomic.Int32
	var wg sync.WaitGroup
	for c := range clients {
		wg.Go(func() {
			for round := range rounds {
				key := fmt.Sprint(c, "-", round)
				expected := fmt.Sprintf("%x\n", sha256.Sum256([]byte("value of "+key)))
				if status, body := call(t, "GET", url+"/lookup?key="+key); status != http.StatusOK || body != expected {
					t.Errorf("lookup: %d %q, expected %q", status, body, expected)
				}
				switch status, body := call(t, "POST", url+"/reindex"); status {
				case http.StatusAccepted:
					jobs.Add(1)
				case http.StatusServiceUnavailable:
					rejected.Add(1)
				default:
					t.Errorf("reindex: %d %q", status, body)
				}
			}
		})
	}
	wg.Wait()

	_, metrics := call(t, "GET", url+"/metrics")
	assertLines(t, metrics,
		fmt.Sprintf("gmp_submitted_total{lane=\"interactive\"} %d\n", clients*rounds),
		fmt.Sprintf("gmp_submitted_total{lane=\"batch\"} %d\n", jobs.Load()),
		fmt.Sprintf("gmp_rejected_total{lane=\"batch\"} %d\n", rejected.Load()),
		"gmp_failed_total{lane=\"interactive\"} 0\n",
		"# TYPE gmp_lent_procs gauge\n",
		"# TYPE gmp_queue_seconds histogram\n",
		"gmp_run_seconds_bucket{lane=\"interactive\",le=\"0.004194304\"} 0\n", // the backend takes 5 ms
	)
	if bucketCount := strings.Count(metrics, `gmp_run_seconds_bucket{lane="batch"`); bucketCount != 16 {
		t.Errorf("got %d buckets, expected 15 and +Inf", bucketCount)
	}
	if strings.Contains(metrics, "gmp_run_seconds_count{lane=\"interactive\"} 0\n") {
		t.Error("no lookup was timed")
	}

	if err := errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()); err != nil {
		t.Errorf("stopping: %v", err)
	}
	accepted := clients*rounds + jobs.Load()
	assertLines(t, log.String(), fmt.Sprintf("stats.submitted=%d stats.completed=%[1]d stats.dropped=0 ", accepted))
}

// A stuckService is a service whose backend answers nothing until finish is called.
type stuckService struct {
	url     string
	fetches atomic.Int32 // counts the calls that have reached the backend
	finish  func()       // starts the shutdown, frees the backend, and waits for the service
}

func startStuckService(t *testing.T, deadline time.Duration) *stuckService {
	watchdog := time.AfterFunc(time.Minute, func() { panic(t.Name() + " hangs") })
	t.Cleanup(func() { watchdog.Stop() })
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	ctx, stop := context.WithCancel(t.Context())
	release, served := make(chan struct{}), make(chan error, 1)
	s := &stuckService{url: "http://" + listener.Addr().String(), finish: func() {
		stop()
		close(release)
		if err := <-served; err != nil {
			t.Error(err)
		}
	}}
	go func() {
		served <- serve(ctx, listener, deadline, func(string) ([]byte, error) {
			s.fetches.Add(1)
			<-release
			return nil, nil
		})
	}()
	return s
}

// waitForMetric scrapes the service until it shows line.
func (s *stuckService) waitForMetric(t *testing.T, line string) {
	for !t.Failed() {
		if _, metrics := call(t, "GET", s.url+"/metrics"); strings.Contains(metrics, line+"\n") {
			return
		}
	}
}

func (s *stuckService) assertStatus(t *testing.T, method, path string, expected int) {
	if status, body := call(t, method, s.url+path); status != expected {
		t.Errorf("%s got %d %q, expected %d", path, status, body, expected)
	}
}

func TestFullBatchLaneRejectsAndShutdownFinishesTheRest(t *testing.T) {
	s := startStuckService(t, time.Minute)
	const lookups, jobs = 16 + 8, 2 + 16
	var clients sync.WaitGroup
	for range lookups {
		clients.Go(func() { s.assertStatus(t, "GET", "/lookup", http.StatusOK) })
	}
	s.waitForMetric(t, `gmp_blocked{lane="interactive"} 16`)
	s.waitForMetric(t, `gmp_queued{lane="interactive"} 8`)
	for range jobs {
		s.assertStatus(t, "POST", "/reindex", http.StatusAccepted)
	}
	s.assertStatus(t, "POST", "/reindex", http.StatusServiceUnavailable)

	s.finish()
	if got, expected := s.fetches.Load(), int32(lookups+4*jobs); got != expected {
		t.Errorf("the backend had %d calls by the end, expected %d", got, expected)
	}
	clients.Wait()
}

func TestLookupThatCannotStartByItsDeadlineNeverReachesTheBackend(t *testing.T) {
	s := startStuckService(t, 50*time.Millisecond)
	// Each client holds one of the lane's 16 slots. On a slow machine its
	// deadline can pass before it has even asked for one, and then it asks again.
	var clients sync.WaitGroup
	for range 16 {
		clients.Go(func() {
			for status := http.StatusServiceUnavailable; status == http.StatusServiceUnavailable; {
				status, _ = call(t, "GET", s.url+"/lookup")
			}
		})
	}
	s.waitForMetric(t, `gmp_blocked{lane="interactive"} 16`)
	s.assertStatus(t, "GET", "/lookup", http.StatusServiceUnavailable)
	s.waitForMetric(t, `gmp_queued{lane="interactive"} 0`)

	s.finish()
	if got := s.fetches.Load(); got != 16 {
		t.Errorf("the backend had %d calls, expected only the 16 that held a slot", got)
	}
	clients.Wait()
}

func TestHedgedLookupStartsSecondAttempt(t *testing.T) {
	s := startStuckService(t, time.Minute)
	var client sync.WaitGroup
	client.Go(func() { s.assertStatus(t, "GET", "/hedged", http.StatusOK) })
	s.waitForMetric(t, `gmp_blocked{lane="interactive"} 2`)
	s.finish()
	client.Wait()
	if got := s.fetches.Load(); got != 2 {
		t.Errorf("the backend had %d calls, expected 2", got)
	}
}
