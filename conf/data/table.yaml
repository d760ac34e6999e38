type: table
