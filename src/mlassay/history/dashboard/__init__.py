"""The dashboard: one HTML file made from a history.

Start at `page.render_dashboard`, which joins the scripts in templates/ with the JSON of `data`.
"""
