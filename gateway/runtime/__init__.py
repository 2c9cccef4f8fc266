"""The one owner of live state: carries decisions out, relays answers and fails over."""
