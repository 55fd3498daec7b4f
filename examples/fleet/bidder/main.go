// Command bidder is one host of the fleet: an OpenRTB 2.6 bidder on loopback that evaluates an exported bid function.
//
// POST /bid takes a bid request. GET /bill takes a billing notice for a bid of any host with the same NOTICE_KEY.
package main

import (
	"bufio"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"strconv"
	"time"
)

const maxRequestBytes = 1_000_000

var (
	functionPath   = flag.String("function", "bidder.json", "the file that Pacer.export wrote")
	redisAddress   = flag.String("redis", "", "the host:port of Redis")
	port           = flag.Int("port", 0, "the port on loopback; by default, any free one")
	noticeURL      = flag.String("notice-url", "", "the URL of the fleet's load balancer; by default, this host's")
	simulatedClock = flag.Bool("simulated-clock", false, "take the time from the header X-Simulated-Time, in ms")
	evaluate       = flag.Bool("evaluate", false, "print the bid for each JSON request on standard input, and exit")
	noticeKey      = []byte(os.Getenv("NOTICE_KEY"))
)

type object = map[string]any

type server struct {
	function *BidFunction
	state    *fleetState
}

func (s server) handleBid(writer http.ResponseWriter, httpRequest *http.Request) {
	writer.Header().Set("x-openrtb-version", "2.6")
	request := bidRequest{At: secondPrice}
	var opportunities []opportunity
	err := json.NewDecoder(http.MaxBytesReader(writer, httpRequest.Body, maxRequestBytes)).Decode(&request)
	if err == nil {
		opportunities, err = parseOpportunities(request, s.function.TicksPerUnit)
	}
	if err != nil {
		writer.WriteHeader(http.StatusBadRequest)
		return
	}
	lambda := s.state.getLambda(getTime(httpRequest))
	var bids []object
	for _, opportunity := range opportunities {
		if request.Test == 0 {
			s.state.countRequest(opportunity.pctr)
		}
		if bid := s.createBid(request, opportunity, lambda); bid != nil {
			bids = append(bids, bid)
		}
	}
	if bids == nil {
		writer.WriteHeader(http.StatusNoContent)
		return
	}
	writer.Header().Set("Content-Type", "application/json")
	seatBids := []object{{"seat": seat, "bid": bids}}
	json.NewEncoder(writer).Encode(object{"id": request.ID, "cur": currency, "seatbid": seatBids})
}

// createBid returns an OpenRTB Bid object, or nil for no bid.
func (s server) createBid(request bidRequest, found opportunity, lambda float64) object {
	ticks := s.function.ComputeBid(Request{
		Pctr:       found.pctr,
		Lambda:     lambda,
		Floor:      found.floor,
		FirstPrice: found.auctionType == firstPrice,
		Codes: map[string]uint32{ // by the feature names of the training log; a request has a site or an app
			"domain":    s.function.HashCategory(request.Site.Domain + request.App.Domain),
			"slotwidth": s.function.HashCategory(strconv.Itoa(found.W)),
		},
	})
	if ticks == 0 {
		return nil
	}
	if found.auctionType == fixedPrice {
		ticks = found.floor
	}
	id := createID()
	bid := object{
		"id": id, "impid": found.impID, "price": float64(ticks) / float64(s.function.TicksPerUnit),
		"adm": "<p>A simulated ad</p>", "adomain": []string{advertiser}, "crid": fmt.Sprintf("%dx%d", found.W, found.H),
		"mtype": bannerMarkup, "w": found.W, "h": found.H,
	}
	if found.dealID != "" {
		bid["dealid"] = found.dealID
	}
	if request.Test == 0 { // A test auction is not billable.
		// The URL holds all that billing needs, so no host stores a bid.
		pctr := strconv.FormatFloat(found.pctr, 'g', -1, 32)
		query := fmt.Sprintf("id=%s&pctr=%s&signature=%s", id, pctr, signNotice(id, pctr))
		bid["burl"] = *noticeURL + "/bill?" + query + "&price=${AUCTION_PRICE}"
	}
	return bid
}

func (s server) handleBill(writer http.ResponseWriter, httpRequest *http.Request) {
	query := httpRequest.URL.Query()
	id, pctr := query.Get("id"), query.Get("pctr")
	cpm, parseError := strconv.ParseFloat(query.Get("price"), 64)
	cost, rangeError := convertToTicks(cpm, s.function.TicksPerUnit)
	status := http.StatusNoContent
	switch {
	case !hmac.Equal([]byte(query.Get("signature")), []byte(signNotice(id, pctr))):
		status = http.StatusForbidden
	case query.Get("price") == "AUDIT": // the exchange's review of a creative, which is not billed
	case parseError != nil || rangeError != nil:
		status = http.StatusBadRequest
	case s.state.billImpression(id, cost, pctr) != nil:
		status = http.StatusServiceUnavailable // The exchange retries the notice.
	}
	writer.WriteHeader(status)
}

func signNotice(id, pctr string) string {
	mac := hmac.New(sha256.New, noticeKey)
	fmt.Fprintf(mac, "%q%q", id, pctr)
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

func createID() string {
	id := make([]byte, 16)
	_, err := rand.Read(id)
	exitOnError(err)
	return hex.EncodeToString(id)
}

func getTime(httpRequest *http.Request) time.Time {
	if !*simulatedClock {
		return time.Now()
	}
	milliseconds, _ := strconv.ParseInt(httpRequest.Header.Get("X-Simulated-Time"), 10, 64)
	return time.UnixMilli(milliseconds)
}

// printBids evaluates requests in the form of a test vector, with the categories as text in "categories".
func printBids(function *BidFunction) {
	output := bufio.NewWriter(os.Stdout)
	defer output.Flush()
	for decoder := json.NewDecoder(os.Stdin); decoder.More(); {
		input := struct {
			Request
			Categories map[string]string
		}{Request: Request{Codes: map[string]uint32{}}}
		exitOnError(decoder.Decode(&input))
		for name, text := range input.Categories {
			input.Codes[name] = function.HashCategory(text)
		}
		fmt.Fprintln(output, function.ComputeBid(input.Request))
	}
}

func exitOnError(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	flag.Parse()
	function, err := LoadBidFunction(*functionPath)
	exitOnError(err)
	if *evaluate {
		printBids(function)
		return
	}
	if *redisAddress == "" || len(noticeKey) == 0 {
		log.Fatal("pass -redis host:port, and set NOTICE_KEY to a secret that all hosts share")
	}
	listener, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", *port))
	exitOnError(err)
	url := "http://" + listener.Addr().String()
	if *noticeURL == "" {
		*noticeURL = url
	}
	s := server{function, &fleetState{redis: redisClient{address: *redisAddress}, processID: createID()}}
	http.HandleFunc("/bid", s.handleBid)
	http.HandleFunc("/bill", s.handleBill)
	fmt.Println("Bidding at", url)
	log.Fatal((&http.Server{ReadTimeout: time.Minute, IdleTimeout: time.Hour}).Serve(listener))
}
