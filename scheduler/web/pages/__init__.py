"""The dashboard's pages, and the code that works out what they show. `app.py`, one folder up, routes to them."""
