paths:
  .github/workflows/*.yml:
    ignore:
      # GitHub has these, and actionlint does not know them.
      - property "workflow_(repository|sha)" is not defined in object type
