"""The two papers' test problems, with their exact optima."""
