package bench

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// addLatencyRows adds the rows that measure latency in and beside a saturated pool.
func (s *suite) addLatencyRows() {
	s.addPoolScenario("StandingBacklog", "Queue time with 1,000 tasks queued for 16 workers; 1 in 50 sleeps for 20 ms, the rest for 1 ms",
		Shape{Size: 16, requiresLimit: true}, runStandingBacklog)

	s.addSaturatedRow("TimerLateness", "Lateness of a 1 ms timer beside a pool saturated with 50 µs tasks", 50*time.Microsecond, func() time.Duration {
		start := time.Now()
		sleepMillisecond()
		return time.Since(start) - time.Millisecond
	})

	var client net.Conn
	buffer := make([]byte, 1)
	row := s.addSaturatedRow("SocketLatency", "Echo over loopback TCP beside a pool saturated with 200 µs tasks", 200*time.Microsecond, func() time.Duration {
		sleepMillisecond()
		start := time.Now()
		_, err := client.Write(buffer)
		Must(err)
		_, err = io.ReadFull(client, buffer)
		Must(err)
		return time.Since(start)
	})
	row.startBackground = func() (stop func()) {
		client, stop = startEchoServer()
		return stop
	}
}

// runStandingBacklog makes a task arrive whenever one completes. Its queue time counts
// from then, even if the pool blocks the producer.
func runStandingBacklog(open func() Pool) Metrics {
	p, backlogSize := open(), scaleCount(1000)
	queueTimes := make([]time.Duration, backlogSize*5/2)
	arrivals := make(chan time.Time, backlogSize+len(queueTimes))
	for range backlogSize {
		arrivals <- time.Now()
	}
	shortSleep, longSleep := p.wrapBlocking(sleepMillisecond), p.wrapBlocking(newSleep(20*time.Millisecond))
	for i := range queueTimes {
		arrivalTime, sleep := <-arrivals, shortSleep
		if i%50 == 0 {
			sleep = longSleep
		}
		p.Submit(func() {
			queueTimes[i] = time.Since(arrivalTime)
			sleep()
			arrivals <- time.Now()
		})
	}
	p.Close()
	return Metrics{P99: computePercentile(queueTimes, 99)}
}

// addSaturatedRow reports probe's latencies while each pool is saturated with tasks of taskDuration.
func (s *suite) addSaturatedRow(name, description string, taskDuration time.Duration, probe func() time.Duration) *Row {
	work := newWork(taskDuration)
	return s.addPoolScenario(name, description, Shape{Saturating: true}, func(open func() Pool) Metrics {
		var finished atomic.Bool
		p := open()
		stop := startLoops(1, p.bindTask(func() {
			if !finished.Load() {
				work()
			}
		}))
		latencies := collectLatencies(150*time.Millisecond, probe)
		finished.Store(true)
		stop()
		p.Close()
		return Metrics{P90: computePercentile(latencies, 90)}
	})
}

// startEchoServer returns a connection to a loopback server in this process.
func startEchoServer() (client net.Conn, stop func()) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Must(err)
	defer listener.Close()
	client, err = net.Dial("tcp", listener.Addr().String())
	Must(err)
	server, err := listener.Accept()
	Must(err)
	var wg sync.WaitGroup
	wg.Go(func() {
		defer server.Close()
		for buffer := make([]byte, 1); ; {
			if _, err := server.Read(buffer); err != nil {
				return
			}
			_, err := server.Write(buffer)
			Must(err)
		}
	})
	return client, func() { client.Close(); wg.Wait() }
}
