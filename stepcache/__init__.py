"""Skip a model's blocks on steps where their result has barely changed."""
