"""Many runs side by side: finding them, summarizing each, and ranking them."""
