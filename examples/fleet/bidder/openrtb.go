// The parts of OpenRTB 2.6 that a banner bidder needs, and the rules on which imps it may bid.

package main

import (
	"errors"
	"fmt"
	"math"
)

const (
	firstPrice, secondPrice, fixedPrice = 1, 2, 3 // values of `at`; only a deal has a fixed price
	bannerMarkup                        = 1       // the value of `mtype`
	currency                            = "USD"
	seat                                = "simulated-seat"
	advertiser                          = "advertiser.example"
	maxCPM                              = 1e7
)

var (
	dealIDs       = []string{"simulated-deal"}
	creativeSizes = []size{{300, 250}, {728, 90}}
)

type size struct{ W, H int }

type floorTerms struct {
	BidFloor    float64
	BidFloorCur string
}

type bidRequest struct {
	ID                      string
	Imp                     []imp
	At, Test                int
	Cur, WSeat, BSeat, BAdv []string
	Site, App               struct{ Domain string }
}

type imp struct {
	ID string
	floorTerms
	Banner *struct {
		size
		Format []size
	}
	Pmp struct {
		PrivateAuction int `json:"private_auction"`
		Deals          []struct {
			ID string
			floorTerms
			At              int
			WSeat, WADomain []string
		}
	}
	Ext struct{ Pctr float64 } // Simulated traffic carries its pCTR. Call your click model instead.
}

// opportunity is an imp on which a bid is eligible.
type opportunity struct {
	size
	impID, dealID string
	auctionType   int
	floor         int64 // ticks
	pctr          float64
}

// parseOpportunities validates every imp of request, and returns the eligible ones.
func parseOpportunities(request bidRequest, ticksPerUnit int64) ([]opportunity, error) {
	if request.ID == "" || len(request.Imp) == 0 {
		return nil, errors.New("a bid request needs an id and at least one imp")
	}
	isBuyerAllowed := allows(request.Cur, currency) && allows(request.WSeat, seat) &&
		!contains(request.BSeat, seat) && !contains(request.BAdv, advertiser)
	var opportunities []opportunity
	for index, imp := range request.Imp {
		if imp.ID == "" || imp.Ext.Pctr < 0 || imp.Ext.Pctr > 1 {
			return nil, fmt.Errorf("imp %d needs an id, and an ext.pctr from 0 to 1", index)
		}
		found := opportunity{size: selectSize(imp), impID: imp.ID, auctionType: request.At, pctr: imp.Ext.Pctr}
		terms := imp.floorTerms
		for _, deal := range imp.Pmp.Deals {
			if contains(dealIDs, deal.ID) && allows(deal.WSeat, seat) && allows(deal.WADomain, advertiser) {
				found.dealID, terms = deal.ID, deal.floorTerms // A deal has its own floor and currency.
				if deal.At != 0 {
					found.auctionType = deal.At
				}
				break
			}
		}
		var err error
		if found.floor, err = convertToTicks(terms.BidFloor, ticksPerUnit); err != nil {
			return nil, err
		}
		hasDeal := found.dealID != ""
		isTypeKnown := found.auctionType == firstPrice || found.auctionType == secondPrice ||
			found.auctionType == fixedPrice && hasDeal
		isFloorKnown := found.floor == 0 || terms.BidFloorCur == "" || terms.BidFloorCur == currency
		if isBuyerAllowed && found.W > 0 && isTypeKnown && isFloorKnown && (hasDeal || imp.Pmp.PrivateAuction == 0) {
			opportunities = append(opportunities, found)
		}
	}
	return opportunities, nil
}

// selectSize returns the first banner size of imp that has a creative, or else the zero size.
func selectSize(imp imp) size {
	if imp.Banner == nil { // There is no video, audio or native creative.
		return size{}
	}
	sizes := imp.Banner.Format
	if len(sizes) == 0 {
		sizes = []size{imp.Banner.size}
	}
	for _, candidate := range sizes {
		if contains(creativeSizes, candidate) {
			return candidate
		}
	}
	return size{}
}

// convertToTicks rounds cpm up to whole ticks. The tolerance keeps 0.07 × 100 at 7.
func convertToTicks(cpm float64, ticksPerUnit int64) (int64, error) {
	if !(cpm >= 0 && cpm <= maxCPM) {
		return 0, fmt.Errorf("the price %v is not between 0 and %v", cpm, maxCPM)
	}
	return int64(math.Ceil(cpm * float64(ticksPerUnit) * (1 - 1e-15))), nil
}

func allows(allowList []string, item string) bool {
	return len(allowList) == 0 || contains(allowList, item)
}

func contains[T comparable](items []T, item T) bool {
	for _, candidate := range items {
		if candidate == item {
			return true
		}
	}
	return false
}
