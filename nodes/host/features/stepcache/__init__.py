"""Skip a MODEL's blocks on steps where their result has barely changed."""
