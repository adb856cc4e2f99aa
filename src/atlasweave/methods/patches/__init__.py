"""The methods of the geodesic patch paper."""
