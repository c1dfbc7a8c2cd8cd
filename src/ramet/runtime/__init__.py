"""Where a run takes place: these modules build the parts and hand them to the loop."""
