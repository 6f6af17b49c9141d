"""Training and evaluating the patch networks of Liskowski and Krawiec (IEEE TMI 2016)."""
