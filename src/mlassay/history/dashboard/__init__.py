"""The dashboard: one HTML file made from a history.

Start at `page.render_dashboard`, which joins the scripts in templates/ with the JSON of `data`.
The scripts judge nothing: Python finds the shifts and the absences. They filter, count and draw,
from one state that is kept in the address, and have no build step.
"""
