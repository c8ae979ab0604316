"""Operations that know the plan. Outside one they are the plain mathematics."""
