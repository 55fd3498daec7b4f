// The evaluator of the file that Pacer.export writes. docs/bid-function.md specifies it.

package main

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"regexp"
	"sort"
	"strings"
)

// Request holds the inputs of one bid. Floor is in ticks.
type Request struct {
	Pctr       float64
	Lambda     float64
	Floor      int64 `json:",string"`
	FirstPrice bool  `json:"first_price"`
	Codes      map[string]uint32
	Numbers    map[string]float64
}

// BidFunction is the exported file.
type BidFunction struct {
	Format       string
	Version      int
	TicksPerUnit int64   `json:"ticks_per_unit,string"`
	Ceiling      int64   `json:",string"`
	ValueUnit    float64 `json:"value_unit"`
	Formula      struct {
		Name string
		C    float64
	}
	Hash struct {
		Offset, Prime, Multiplier uint64   `json:",string"`
		NullCodes                 []uint32 `json:"null_codes"`
		TestVectors               []struct {
			Text string
			Code uint32
		} `json:"test_vectors"`
	}
	Shading *struct {
		HasBindingFloors bool      `json:"has_binding_floors"`
		TieMargin        float64   `json:"tie_margin"`
		CandidateBids    []float64 `json:"candidate_bids"`
		Nodes            []treeNode
	}
	TestVectors []struct {
		Request
		Bid int64 `json:",string"`
	} `json:"test_vectors"`
}

type treeNode struct {
	Split *struct {
		Kind, Feature string
		Thresholds    []float64
		Codes         []uint32
		Children      []int
		Default       *int
	}
	Bids, Thresholds []float64
	WinProbabilities []float64 `json:"win_probabilities"`
}

// LoadBidFunction reads the file at path, and checks this evaluator against its test vectors.
func LoadBidFunction(path string) (*BidFunction, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	f := &BidFunction{}
	if err := json.Unmarshal(data, f); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	if f.Format != "rtb-bid-function" || f.Version != 1 {
		return nil, fmt.Errorf("%s has format %q, version %d; expected rtb-bid-function 1", path, f.Format, f.Version)
	}
	for _, vector := range f.Hash.TestVectors {
		if code := f.HashCategory(vector.Text); code != vector.Code {
			return nil, fmt.Errorf("%s: the code of %q is %d; expected %d", path, vector.Text, code, vector.Code)
		}
	}
	for index, vector := range f.TestVectors {
		if bid := f.ComputeBid(vector.Request); bid != vector.Bid {
			return nil, fmt.Errorf("%s: test vector %d gives the bid %d; expected %d", path, index, bid, vector.Bid)
		}
	}
	return f, nil
}

var wholeNumber = regexp.MustCompile(`^(?:0*([0-9]+))?(?:\.0*)?$`)

// HashCategory returns the code of a category's text.
func (f *BidFunction) HashCategory(text string) uint32 {
	text = strings.TrimFunc(text, func(character rune) bool { return character <= ' ' })
	if match := wholeNumber.FindStringSubmatch(text); match != nil {
		text = match[1]
	}
	state := f.Hash.Offset
	for _, octet := range []byte(text) {
		state = (state ^ uint64(octet)) * f.Hash.Prime
	}
	code := uint32(((state ^ state>>32) * f.Hash.Multiplier) >> 32)
	if code == 0 {
		code = 1
	}
	for _, nullCode := range f.Hash.NullCodes {
		if code == nullCode {
			return 0
		}
	}
	return code
}

// ComputeBid returns the bid for request in whole ticks. Zero means no bid.
func (f *BidFunction) ComputeBid(request Request) int64 {
	pctr := float64(float32(math.Min(request.Pctr/f.ValueUnit, 1)))
	valuation := math.Min(pctr/(request.Lambda/f.ValueUnit), 1e200)
	bid, c := valuation, f.Formula.C
	switch {
	case f.Shading != nil && request.FirstPrice:
		bid = f.shadeBid(f.findNode(request, pctr), valuation, float64(request.Floor))
	case f.Formula.Name == "ortb1": // The conversions prevent a fused multiply-add.
		bid = c * valuation / (math.Sqrt(float64(c*valuation)+float64(c*c)) + c)
	case f.Formula.Name == "ortb2":
		bid = 2 * c * math.Sinh(math.Asinh(valuation/c)/3)
	}
	ticks := int64(math.Min(bid, 1<<62))
	if ticks > f.Ceiling {
		ticks = f.Ceiling
	}
	if ticks < request.Floor {
		return 0
	}
	return ticks
}

// findNode descends the tree while it has a branch for request.
func (f *BidFunction) findNode(request Request, pctr float64) *treeNode {
	node := &f.Shading.Nodes[0]
	for node.Split != nil {
		split := node.Split
		var child *int
		switch split.Kind {
		case "pctr":
			child = &split.Children[countAtMost(split.Thresholds, pctr)]
		case "floor":
			child = &split.Children[countAtMost(split.Thresholds, float64(request.Floor))]
		case "number":
			if number, found := request.Numbers[split.Feature]; found && !math.IsNaN(number) {
				child = &split.Children[countAtMost(split.Thresholds, float64(float32(number)))]
			}
		case "category":
			if code, found := request.Codes[split.Feature]; found {
				child = split.Default
				index := sort.Search(len(split.Codes), func(i int) bool { return split.Codes[i] >= code })
				if index < len(split.Codes) && split.Codes[index] == code {
					child = &split.Children[index]
				}
			}
		}
		if child == nil {
			break
		}
		node = &f.Shading.Nodes[*child]
	}
	return node
}

// shadeBid returns the bid with the highest expected surplus at node. All amounts are ticks.
func (f *BidFunction) shadeBid(node *treeNode, valuation, floor float64) float64 {
	bid := node.Bids[countAtMost(node.Thresholds, valuation)]
	minBid := floor + f.Shading.TieMargin
	if !f.Shading.HasBindingFloors || floor == 0 || bid >= minBid {
		return bid
	}
	if minBid > float64(f.Ceiling) {
		return 0
	}
	bestBid, bestSurplus := 0.0, 0.0
	for index, candidate := range f.Shading.CandidateBids {
		candidate = math.Max(candidate, minBid)
		if surplus := (valuation - candidate) * node.WinProbabilities[index]; surplus > bestSurplus {
			bestBid, bestSurplus = candidate, surplus
		}
	}
	return bestBid
}

// countAtMost returns how many of the ascending thresholds are at most value.
func countAtMost(thresholds []float64, value float64) int {
	return sort.Search(len(thresholds), func(i int) bool { return thresholds[i] > value })
}
