// The state that the fleet shares in Redis: λ, the totals, and the ids of the bids that were billed.

package main

import (
	"fmt"
	"log"
	"math"
	"sync"
	"time"
)

const (
	syncInterval  = 10 * time.Second
	lambdaTimeout = 3 * time.Minute // A host stops bidding when λ is older than this.
	noticeTimeout = 24 * time.Hour  // A billed id is retained for this long, to detect repeats.
	maxSampleSize = 100             // pCTRs per host and sync
)

// Each process writes its own cumulative request count, so a retry counts nothing twice.
const syncScript = `
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
if #ARGV > 2 then
  redis.call('RPUSH', KEYS[2], unpack(ARGV, 3))
  redis.call('LTRIM', KEYS[2], -4096, -1)
end
local pacing = redis.call('HMGET', KEYS[3], 'lambda', 'time', 'budget')
local cost = redis.call('HGET', KEYS[4], 'cost')
return table.concat({pacing[1] or 'inf', pacing[2] or '0', pacing[3] or '0', cost or '0'}, ' ')`

// The check for a repeat and the increments are one atomic step.
const billScript = `
if redis.call('SET', KEYS[1], 1, 'NX', 'EX', ARGV[1]) then
  redis.call('HINCRBY', KEYS[2], 'impression_count', 1)
  redis.call('HINCRBY', KEYS[2], 'cost', ARGV[2])
  redis.call('HINCRBYFLOAT', KEYS[2], 'value', ARGV[3])
end
return ''`

type pacing struct {
	lambda             float64
	time, budget, cost int64 // milliseconds since 1970, and ticks
}

type fleetState struct {
	redis        redisClient
	processID    string
	mutex        sync.Mutex // guards the fields below
	pacing       pacing
	lastSync     time.Time
	isSyncing    bool
	requestCount int64
	sample       []any
}

// countRequest records one eligible imp with its pctr, whether or not it gets a bid.
func (s *fleetState) countRequest(pctr float64) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.requestCount++
	if len(s.sample) < maxSampleSize {
		s.sample = append(s.sample, pctr)
	}
}

// getLambda returns λ at now, or infinity if it has expired or the budget is spent.
func (s *fleetState) getLambda(now time.Time) float64 {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	if !s.isSyncing && now.Sub(s.lastSync).Abs() >= syncInterval {
		s.syncWithRedis(now)
	}
	if now.Sub(time.UnixMilli(s.pacing.time)).Abs() > lambdaTimeout || s.pacing.cost >= s.pacing.budget {
		return math.Inf(1)
	}
	return s.pacing.lambda
}

// syncWithRedis writes the counts and reads λ. It releases the mutex meanwhile, so only one request waits for Redis.
func (s *fleetState) syncWithRedis(now time.Time) {
	arguments := append([]any{s.processID, s.requestCount}, s.sample...)
	s.lastSync, s.isSyncing, s.sample = now, true, nil
	s.mutex.Unlock()
	var latest pacing
	reply, err := s.redis.evalScript(syncScript, []string{"requests", "sample", "pacing", "totals"}, arguments...)
	if err == nil {
		_, err = fmt.Sscan(reply, &latest.lambda, &latest.time, &latest.budget, &latest.cost)
	}
	s.mutex.Lock()
	s.isSyncing = false
	if err != nil {
		log.Printf("keeping the last λ until it expires: %v", err)
		return
	}
	s.pacing = latest
}

// billImpression adds cost, in ticks, and pctr to the totals, once for each bidID.
func (s *fleetState) billImpression(bidID string, cost int64, pctr string) error {
	keys := []string{"billed:" + bidID, "totals"}
	_, err := s.redis.evalScript(billScript, keys, int(noticeTimeout.Seconds()), cost, pctr)
	return err
}
