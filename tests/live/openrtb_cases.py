"""OpenRTB 2.6 requests, and the responses that both example bidders must give."""

BANNER_IMP = {"id": "1", "banner": {"w": 300, "h": 250}, "ext": {"pctr": 0.01}}


def create_request(imp_fields=None, **request_fields):
    imp = {name: value for name, value in (BANNER_IMP | (imp_fields or {})).items() if value is not None}
    return {"id": "r", "imp": [imp]} | request_fields


def create_private_request(**deal_fields):
    return create_request({"pmp": {"private_auction": 1, "deals": [{"id": "simulated-deal"} | deal_fields]}})


MALFORMED_REQUESTS = [
    {"id": "r", "imp": [BANNER_IMP, later_imp]}
    for later_imp in (
        3,
        {"banner": BANNER_IMP["banner"]},
        BANNER_IMP | {"bidfloor": "x"},
        BANNER_IMP | {"bidfloor": -1},
    )
]
NO_BID_REQUESTS = [
    create_request({"banner": None, "video": {"mimes": ["video/mp4"]}}),
    create_request({"banner": None, "native": {"request": "{}"}}),
    create_request({"banner": {"format": [{"w": 160, "h": 600}]}}),
    create_request({"bidfloor": 5000}),
    create_request({"bidfloor": 0.01, "bidfloorcur": "EUR"}),
    create_request(cur=["EUR"]),
    create_request(at=3),
    create_request(at=501),
    create_request(wseat=["other"]),
    create_request(bseat=["simulated-seat"]),
    create_request(badv=["advertiser.example"]),
    create_private_request(id="other"),
    create_private_request(wseat=["other"]),
    create_private_request(wadomain=["other.example"]),
    create_private_request(bidfloor=5000),
]
REQUESTS_WITH_EXPECTED_FIELDS = [
    (create_request(), {"impid": "1", "mtype": 1, "w": 300, "h": 250}),
    (create_request(at=1, cur=["EUR", "USD"]), {}),
    (create_request({"video": {"mimes": ["video/mp4"]}}), {"mtype": 1}),
    (create_request({"banner": {"format": [{"w": 160, "h": 600}, {"w": 728, "h": 90}]}}), {"w": 728, "h": 90}),
    (create_request({"pmp": {"deals": [{"id": "other"}]}}), {"dealid": None}),
    (create_private_request(), {"dealid": "simulated-deal"}),
    (create_private_request(at=3, bidfloor=0.07), {"dealid": "simulated-deal", "price": 0.07}),
    (create_request(test=1), {"burl": None, "nurl": None}),
]


def assert_follows_openrtb(post_request):
    """Assert the responses of `post_request`, which returns the status and the JSON body for a bid request."""
    for request in MALFORMED_REQUESTS:
        assert post_request(request) == (400, None), request
    for request in NO_BID_REQUESTS:
        assert post_request(request) == (204, None), request
    for request, expected in REQUESTS_WITH_EXPECTED_FIELDS:
        status, response = post_request(request)
        assert status == 200 and (response["id"], response["cur"]) == ("r", "USD"), request
        (bid,) = response["seatbid"][0]["bid"]
        assert {name: bid.get(name) for name in expected} == expected
        assert bid["price"] > 0 and ("test" in request or "${AUCTION_PRICE}" in bid["burl"])
