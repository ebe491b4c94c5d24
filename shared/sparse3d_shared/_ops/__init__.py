"""Operations on tensors: each makes a plan, and a front end applies it to the features."""
