"""Named data sets: the iPinYou campaigns, their synthetic counterparts, AuctionNet, and the ad scenarios.

published.py        the campaigns' published statistics, and the locations of their files
download.py         downloads a file; ipinyou.py reads the raw archive
auctionnet.py       AuctionNet's rows as a log; market_days.py reads them for a competition
synthetic.py        generates a campaign from its published statistics
ad_scenarios.py     click rates for the ad-selection problem
"""
