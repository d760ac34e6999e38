type: sequential
