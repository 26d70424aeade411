package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"strconv"
	"sync"
	"time"
)

// An httpClient sends requests to one loopback server, over a bounded number of connections.
type httpClient struct {
	url       string
	transport *http.Transport
	slots     channelSemaphore
}

// newHTTPClient opens all its connections in advance, because the kernel stalls a
// process whenever its descriptor table grows. Closing server closes them.
func newHTTPClient(server *httptest.Server, connectionCount int) *httpClient {
	transport := &http.Transport{MaxConnsPerHost: connectionCount, MaxIdleConnsPerHost: connectionCount}
	c := &httpClient{server.URL, transport, make(channelSemaphore, connectionCount)}
	var connected sync.WaitGroup
	connected.Add(connectionCount)
	waitForAllConnections := func(httptrace.GotConnInfo) { connected.Done(); connected.Wait() }
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{GotConn: waitForAllConnections})
	produceTasks(connectionCount, connectionCount, func() { c.get(ctx, "/health") })
	return c
}

// get reports whether the response had status 200. It fails immediately if every
// connection is in use, so that a slow server cannot prolong the run.
func (c *httpClient) get(ctx context.Context, path string) bool {
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	default:
		return false
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, c.url+path, nil)
	Must(err)
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}

// startServer serves mux on loopback, with a health check at /health.
func startServer(mux *http.ServeMux) *httptest.Server {
	mux.HandleFunc("/health", func(http.ResponseWriter, *http.Request) {})
	return httptest.NewServer(mux)
}

// addHTTPRows adds the rows that use loopback HTTP. Clients and servers share the process.
func (s *suite) addHTTPRows() {
	for _, clientCount := range []int{1, 8} {
		description := fmt.Sprintf("A handler fans out 5 to 50 loopback HTTP calls of 10 ms, without Block, for %s", formatQuantity(clientCount, "client"))
		s.addRow(fmt.Sprint("HTTPFanOut/clients=", clientCount), description,
			s.newGroupContenders(groupShape{from: external, poolSize: maxFanOut * clientCount}, func(newGroup func() Group, opCount int) Metrics {
				return averageTrials(func() Metrics { return runFanOut(newGroup, clientCount) })(opCount)
			})...)
	}
	s.addLimiterRow("HTTPService", "An HTTP service at twice its capacity, with a noisy and a quiet tenant", 2, runService)
}

const minFanOut, maxFanOut = 5, 50

// runFanOut has each client call the handler 15 times. Every contender gets the same fan-outs.
func runFanOut(newGroup func() Group, clientCount int) Metrics {
	mux, sleep := http.NewServeMux(), newSleep(10*time.Millisecond)
	mux.HandleFunc("/item", func(http.ResponseWriter, *http.Request) { sleep() })
	server := startServer(mux)
	defer server.Close()
	backend := newHTTPClient(server, maxFanOut*clientCount)
	ctx, cancel := context.WithTimeout(context.Background(), 10*scenarioTimeout)
	defer cancel()
	callBackend := func() error {
		if !backend.get(ctx, "/item") {
			return fmt.Errorf("GET %s/item failed", backend.url)
		}
		return nil
	}
	var log latencyLog
	var clients sync.WaitGroup
	for client := range clientCount {
		clients.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(client)))
			for range scaleCount(15) {
				start := time.Now()
				runGroup(newGroup(), minFanOut+random.IntN(maxFanOut-minFanOut+1), callBackend)
				log.add(time.Since(start))
			}
		})
	}
	clients.Wait()
	return Metrics{P50: computePercentile(log.latencies, 50), P90: computePercentile(log.latencies, 90)}
}

// newServiceMux runs task for a tenant, with the deadline in the request's path.
func newServiceMux(tenants []doFunc, task requestFunc) *http.ServeMux {
	mux := http.NewServeMux()
	for tenant, do := range tenants {
		mux.HandleFunc(fmt.Sprintf("/work/%d/{deadline}", tenant), func(w http.ResponseWriter, r *http.Request) {
			deadline, err := strconv.ParseInt(r.PathValue("deadline"), 10, 64)
			Must(err)
			ctx, cancel := context.WithDeadline(r.Context(), time.Unix(0, deadline))
			defer cancel()
			if _, err := do(ctx, task); err != nil {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		})
	}
	return mux
}

// runService sends requests of 0.5 ms for a second, a twentieth of them from the quiet
// tenant. The latency of a failed request counts as at least requestTimeout.
func runService(tenants []doFunc) Metrics {
	const noisyTenant, quietTenant, taskDuration = 0, 1, 500 * time.Microsecond
	duration, totalRate := scaleDuration(time.Second), 2*computeCapacity(taskDuration)
	server := startServer(newServiceMux(tenants, newRequest(taskDuration)))
	defer server.Close()
	noisyClient, quietClient := newHTTPClient(server, scaleCount(1024)), newHTTPClient(server, scaleCount(256))
	healthClient := newHTTPClient(server, scaleCount(64))
	ctx, cancel := context.WithTimeout(context.Background(), duration+scenarioTimeout)
	defer cancel()
	stopSampler, counter := startMemorySampler(), newReplyCounter(duration)

	var requests sync.WaitGroup
	startLoad := func(perSecond float64, sendRequest func(deadline time.Time) bool) *latencyLog {
		log := new(latencyLog)
		requests.Go(func() {
			generateArrivals(perSecond, duration, func(time.Time) {
				requests.Go(func() {
					start := time.Now()
					if sendRequest(start.Add(requestTimeout)) {
						log.add(time.Since(start))
					} else {
						log.add(max(time.Since(start), requestTimeout))
					}
				})
			})
		})
		return log
	}
	newSender := func(client *httpClient, tenant int) func(time.Time) bool {
		return func(deadline time.Time) bool {
			ok := client.get(ctx, fmt.Sprintf("/work/%d/%d", tenant, deadline.UnixNano()))
			if ok {
				counter.recordReply(deadline)
			}
			return ok
		}
	}
	startLoad(0.95*totalRate, newSender(noisyClient, noisyTenant))
	quietLog := startLoad(0.05*totalRate, newSender(quietClient, quietTenant))
	healthLog := startLoad(200, func(time.Time) bool { return healthClient.get(ctx, "/health") })
	requests.Wait()
	return Metrics{
		ReplyRate:      counter.computeRate(),
		QuietTenantP99: computePercentile(quietLog.latencies, 99),
		HealthCheckP99: computePercentile(healthLog.latencies, 99),
		PeakMemory:     stopSampler(),
	}
}
