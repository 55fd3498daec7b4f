module bidder

go 1.19
